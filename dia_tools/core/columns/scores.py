"""Columns that dia-score writes."""

from dia_tools.core.columns.column import Column

TITLE = "Scores"
COLUMNS = (
    Column("tp", "", "d", "Injections detected and accepted"),
    Column("fp", "", "d", "Artifacts accepted, of either sign"),
    Column("fn", "", "d", "Injections missed or rejected"),
    Column("precision", "", ".4f", "tp / (tp + fp)"),
    Column("recall", "", ".4f", "tp / injected: the completeness"),
    Column("f1", "", ".4f", "2 tp / (2 tp + fp + fn), over all injections"),
    Column("bin_low", "", ".6g", "With --completeness: the bin's lower edge, included"),
    Column("bin_high", "", ".6g", "With --completeness: the upper edge; empty if unbounded"),
    Column("cut", "", ".6g", "With --sweep: the lowest p_real, or absolute snr, that is accepted"),
    Column("tn", "", "d", "Artifacts rejected"),
    Column("injected", "", "d", "Rows of the truth, once for each difference of their frame"),
    Column("missed", "", "d", "Injections with no candidate"),
    Column("recovered", "", "d", "Injections with a candidate, accepted or not"),
    Column("artifacts", "", "d", "Candidates with no injection, accepted or not"),
    Column("tpr", "", ".4f", "recovered / injected"),
    Column("fnr", "", ".4f", "missed / injected"),
    Column("fpr", "", ".4f", "artifacts / injected, as defined in the paper; can exceed 1"),
    Column("f1_unclassified", "", ".4f", "f1 with every candidate accepted"),
    Column("detectable", "", "d", "Injections of snr_ideal 5 or more"),
    Column("recall_detectable", "", ".4f", "Fraction of the detectable injections accepted"),
    Column("f1_ceiling", "", ".4f", "f1 of accepting exactly the detectable injections"),
    Column("recall_low", "", ".4f", "Lower bound of the 1σ Wilson interval of recall"),
    Column("recall_high", "", ".4f", "Upper bound of that interval"),
    Column("outcome", "", "s", "With --list: tp, rejected, missed, fp or tn"),
    Column("true_flux", "new frame's", ".6g", "With --list: the truth's flux"),
    Column("true_mag", "mag", ".4f", "With --list: the truth's mag"),
)
