"""The text summary that dia-train prints."""

from dia_tools.learn.training import TrainingResult


def format_training_summary(result: TrainingResult) -> str:
    """Return the confusion matrix of each fold and the selected features with importances."""
    model, folds, importances = result.model, result.folds, result.importances
    warning = " (too few frames), so scores may be optimistic" if result.grouping == "row" else ""
    lines = [
        f"{model.id}: {model.summary['real']} real and {model.summary['bogus']} bogus candidates; "
        f"real if p_real > {model.threshold:.4f}",
        f"Validation in {len(folds)} folds, split by {result.grouping}{warning}:",
        "  fold      tp      fp      fn      tn  precision  recall     f1  features",
    ]
    row_format = "{:6d}{:8d}{:8d}{:8d}{:8d}{:11.3f}{:8.3f}{:7.3f}{:10d}"
    lines += [row_format.format(*values) for values in zip(*folds.columns.values(), strict=True)]
    if "prior" in model.summary:
        lines.insert(1, f"Adds the log-odds of the prior model {model.summary['prior']}.")
    if count := model.summary["set_aside"]:
        lines.insert(2, f"{count} bogus rows are likely variables: validated but not trained on.")
    selected = importances.take(importances["selected"] > 0)
    lines.append(f"Selected {len(selected)} of {len(importances)} features, by importance:")
    lines += [
        f"  {name:24}{importance:7.3f}   in {count} of {len(folds)} folds"
        for name, importance, _, count in zip(*selected.columns.values(), strict=True)
    ]
    return "\n".join(lines)
