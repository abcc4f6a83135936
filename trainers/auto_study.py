"""Pretrain, evaluate and fine-tune with `auto`, then print scores and the normalized cumulative drop (NCD)."""

import csv
from pathlib import Path

import numpy as np
import tyro

from torchrl_suf import evaluate, finetune, resume
from torchrl_suf.analysis.scores import get_reference_returns, normalize_score


def read_scores(rows: list[dict[str, str]], column: str, env: str) -> tuple[np.ndarray, np.ndarray]:
    steps, returns = np.array([(row["step"], row[column]) for row in rows if row[column]], float).T
    return steps, compute_score(returns, env)


def compute_score[Returns: (float, np.ndarray)](returns: Returns, env: str) -> Returns:
    return normalize_score(returns, *get_reference_returns(env))


def main(
    dataset: Path, env: str, out: Path, seed: int = 101, pretrain_steps: int = 30_000, steps: int = 50_000
) -> None:
    schedule = {"eval_every": 2500, "early_eval_every": 500}
    run = finetune(dataset, env=env, out=out, seed=seed, pretrain_steps=pretrain_steps, steps=0, **schedule)
    initial_score = compute_score(evaluate(run, episodes=100)["return"], env)
    exploration_score = compute_score(evaluate(run, episodes=30, explore=True)["return"], env)
    resume(run, steps=steps)

    with (out / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["phase"] == "online"]
    eval_steps, scores = read_scores(rows, "return", env)
    ncd = np.trapezoid(np.maximum(1 - scores / scores[0], 0), eval_steps) / eval_steps[-1]
    eval_steps, collection_scores = read_scores(rows, "collecting_return", env)
    collection_ncd = np.average(
        np.maximum(1 - collection_scores / exploration_score, 0), weights=np.diff(eval_steps, prepend=0)
    )
    print(f"start {initial_score:.1f}, sampled {exploration_score:.1f}", end=", ")
    print(f"lowest {scores.min():.1f}, last five {scores[-5:].mean():.1f}")
    print(f"NCD {ncd:.3f}, collecting NCD {collection_ncd:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
