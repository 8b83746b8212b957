"""The tables and the picture of `methods.py`. The first method is the baseline."""

import numpy as np
from matplotlib.figure import Figure

from agentgym.evaluation.statistics import margin_over_runs

AXES = {"tokens": "Sampled tokens", "seconds": "Seconds of training"}


def with_interval(values, sign=""):
    """The mean over seeds, with Student's 95% interval."""
    mean = np.mean(values)
    margin = margin_over_runs([list(values)])
    return f"{mean:{sign}z.0f} ({mean - margin:{sign}z.0f} to {mean + margin:{sign}z.0f})"


def paired(values, baseline):
    """The mean difference on the same seeds, in bold if its interval excludes 0."""
    differences = values - baseline
    text = with_interval(differences, "+")
    return f"**{text}**" if abs(differences.mean()) > margin_over_runs([list(differences)]) else text


def final_success(runs):
    return 100 * np.array([run["success"] for run in runs])


def total_seconds(runs):
    return np.array([run["seconds"][-1] for run in runs])


def print_comparison(methods, rates):
    baseline = next(iter(methods.values()))
    print("| Method | Rate | Success, % | Points over GRPO | Tokens | Updates | Seconds | Seconds over GRPO |")
    print("|---" * 8 + "|")
    for method, runs in methods.items():
        cells = [
            method,
            f"{rates[method]:.0e}".replace("e-0", "e-"),
            with_interval(final_success(runs)),
            "" if runs is baseline else paired(final_success(runs), final_success(baseline)),
            f"{np.mean([run['tokens'][-1] for run in runs]):,.0f}",
            f"{np.mean([len(run['curve']) for run in runs]):.1f}",
            f"{total_seconds(runs).mean():.0f}",
            "" if runs is baseline else paired(total_seconds(runs), total_seconds(baseline)),
        ]
        print(f"| {' | '.join(cells)} |")


def draw_curve(axes, method, runs, spent, points=5):
    """A step's episodes measure the model as it was before that step, and the last point is the final evaluation."""
    shares = np.linspace(0, 1, points)
    curves = []
    for run in runs:
        before_each_step = np.array([0, *run[spent]]) / run[spent][-1]
        curves.append(100 * np.interp(shares, before_each_step, [*run["curve"], run["success"]]))
    places = shares * np.mean([run[spent][-1] for run in runs])
    mean = np.mean(curves, axis=0)
    error = np.std(curves, axis=0, ddof=1) / np.sqrt(len(curves))
    axes.plot(places, mean, marker="o", markersize=3, label=method)
    axes.fill_between(places, mean - error, mean + error, alpha=0.1)


def draw_curves(by_env, path):
    figure = Figure(figsize=(10, 0.5 + 3.3 * len(by_env)), layout="constrained")
    rows = figure.subplots(len(by_env), len(AXES), squeeze=False)
    for row, (env, methods) in zip(rows, by_env.items(), strict=True):
        for axes, (spent, label) in zip(row, AXES.items(), strict=True):
            for method, runs in methods.items():
                draw_curve(axes, method, runs, spent)
            axes.set(title=env, xlabel=label, ylabel="Success, %", ylim=(0, 100))
            axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)
