"""The tables and the picture of `methods.py`. The first method is the baseline."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from scipy import stats


def grouped(results):
    """By environment and method, in the order in which they came."""
    groups = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[result["env"]][result["method"]].append(result)
    return groups


def column(runs, key):
    return np.array([run[key] for run in sorted(runs, key=lambda run: run["seed"])])


def paired(runs, baseline, key, scale, digits):
    """The mean difference on the same seeds, with Student's 95% interval."""
    differences = scale * (column(runs, key) - column(baseline, key))
    mean, half = differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    text = f"{mean:+.{digits}f} ({mean - half:+.{digits}f} to {mean + half:+.{digits}f})"
    return f"**{text}**" if abs(mean) > half else text


def print_pilot(results):
    for env, methods in grouped(results).items():
        for method, runs in methods.items():
            rates = {
                run["rate"]: column([r for r in runs if r["rate"] == run["rate"]], "success").mean() for run in runs
            }
            print(f"{env}, {method}: {max(rates, key=rates.get)}, of", {r: f"{s:.0%}" for r, s in rates.items()})


def print_comparison(results, starts):
    for env, methods in grouped(results).items():
        start, baseline = starts[env], next(iter(methods.values()))
        print(f"\n{env}: {start['parameters']:,} parameters, {sum(column(results, 'errors'))} errors in all runs\n")
        print("| Method | Rate | Success | Points over GRPO | Updates | Env steps | Observation loss | Over GRPO |")
        print("|---" * 8 + "|")
        print(f"| The warm start | | {start['success']:.1%} | | | | {start['observation_loss']:.2f} | |")
        for method, runs in methods.items():
            cells = [
                method,
                f"{runs[0]['rate']:.0e}".replace("e-0", "e-"),
                f"{column(runs, 'success').mean():.1%}",
                "" if runs is baseline else paired(runs, baseline, "success", 100, 1),
                f"{np.mean([len(run['curve']) for run in runs]):.0f}",
                f"{column(runs, 'env_steps').mean():,.0f}",
                f"{column(runs, 'observation_loss').mean():.2f}",
                "" if runs is baseline else paired(runs, baseline, "observation_loss", 1, 2),
            ]
            print(f"| {' | '.join(cells)} |")


def draw_curves(results, path, bins=6):
    groups = grouped(results)
    figure = Figure(figsize=(5 * len(groups), 3.8), layout="constrained")
    for axes, (env, methods) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True):
        edges = np.linspace(0, min(run["tokens"][-1] for runs in methods.values() for run in runs), bins + 1)
        middles = (edges[1:] + edges[:-1]) / 2
        for method, runs in methods.items():
            curves = [100 * stats.binned_statistic(run["tokens"], run["curve"], bins=edges).statistic for run in runs]
            mean, error = np.mean(curves, axis=0), stats.sem(curves)
            axes.plot(middles, mean, marker="o", markersize=3, label=method)
            axes.fill_between(middles, mean - error, mean + error, alpha=0.12)
        axes.set(title=env, xlabel="Sampled tokens", ylabel="Success while training, %")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)
