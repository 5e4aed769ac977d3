import polars as pl

from lab.evidence import checks, figures
from lab.trials.timing import ratios

LAB_S = [1.0, 2.0, 3.0, 4.0, 5.0]
PEERS_S = {
    "slower": [2.0, 8.0, 4.0, 40.0, 6.0],
    "quicker": [0.5, 1.6, 0.3, 1.0, 4.0],  # the median ratio is 2, and the ratio of medians 3
    "level": [2.0, 4.0, 6.0, 8.0, 4.0],
    "absent": [None] * 5,
}


def against():
    rows = [(peer, *pair) for peer, times in PEERS_S.items() for pair in zip(LAB_S, times, strict=True)]
    table = ratios.summarised(
        pl.DataFrame(rows, ["peer", "lab_s", "peer_s"], orient="row"), "lab_s", "peer_s", ["peer"]
    )
    return table.with_columns(faster=ratios.faster(pl.lit("lab"), pl.col("peer")))


def test_either_side_is_called_faster_only_if_the_whole_interval_says_so():
    assert against().select("peer", "ratio", "faster").rows() == [
        ("slower", 0.5, "lab"),
        ("quicker", 2.0, "quicker"),
        ("level", 0.5, "unknown"),
        ("absent", None, "not run"),
    ]


def test_a_figure_draws_the_ratio_and_interval_that_its_claim_states():
    pairs = pl.DataFrame({"lab": LAB_S, "peer": PEERS_S["quicker"]})
    _, stated = checks.paired_ratio(pairs, subject="lab", baseline="peer", at_most=1)
    assert stated.startswith("2.00\xd7 (median of 5 pairs, 90% interval 1.25 to 10.0)")
    chart = figures.ratio_chart(against().filter(peer="quicker"), pl.col("peer"), title="", measure="")
    interval, median, _ = chart.axes[0].lines
    assert (list(median.get_xdata()), list(interval.get_xdata())) == ([2.0], [1.25, 10.0])
