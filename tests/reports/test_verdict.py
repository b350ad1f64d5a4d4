"""The sentences that a run ends with."""

import pytest

from headshear.evaluate.scores import Score
from headshear.jobs.savings import size_change
from headshear.reports.verdict import verdict_of

SAVINGS = {"parameters": size_change(100, 70), "bytes": size_change(269_030_016, 188_321_011)}


def paired(name, before, after, better="lower", **options):
    return {name: Score.mean(name, after, better, **options).summary(Score.mean(name, before, better, **options))}


def verdict(scores, **record):
    return verdict_of({"savings": SAVINGS, "scores": scores, **record})


def test_a_mild_cut_has_two_sentences():
    assert verdict(paired("perplexity (pydoc)", [2, 3] * 3, [2.1, 3.1] * 3, exponential=True)) == {
        "saved": "The weights go from 269.0 MB to 188.3 MB (30.0% less).",
        "cost": "Perplexity on pydoc rises by 10.5%.",
        "caution": None,
    }
    assert "unknown" in verdict({})["cost"]


def test_no_change_is_not_called_one():
    scores = paired("perplexity (a)", [2, 3] * 3, [1.9999, 2.9999] * 3, exponential=True) | paired(
        "accuracy", [1], [1], "higher"
    )
    assert verdict(scores)["cost"] == "Perplexity on a is unchanged, and accuracy stays at 1."
    biases = {"parameters": size_change(10**6, 10**6 + 1), "bytes": size_change(10**6, 10**6 + 2)}
    assert verdict(scores, savings=biases)["saved"] == "The model keeps its size."


def test_a_suite_speaks_through_its_overall_score():
    overall = paired("longbench/overall", [40, 20], [20, 36], "higher")
    found = verdict(overall | paired("longbench/code", [40, 41], [20, 21], "higher"))
    assert (found["cost"], found["caution"]) == ("The overall longbench score goes from 30 to 28 (too few rows).", None)


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        (paired("perplexity (a)", [2, 3] * 3, [2.3, 3.3] * 3, exponential=True), "rises by 35.0%"),
        (paired("answers that loop (chat)", [0] * 20, [1, 0] * 10), "50% of its answers loop (the original's: 0%)"),
        (paired("answers that loop (chat)", [1, 0] * 10, [0, 1] * 10), None),
        (paired("answers that loop (chat)", [0] * 5, [1, 0, 0, 0, 0]), None),
        (paired("accuracy", [0.8, 0.9] * 3, [0.5, 0.6] * 3, "higher"), "accuracy goes from 0.85 to 0.55"),
        (paired("accuracy", [0.8, 0.9], [0.5, 0.6], "higher"), None),
        (paired("decoding speed (tokens/s)", [3, 3.1] * 3, [2, 2.1] * 3, "higher", exponential=True), None),
        ({"KL to the original (a)": Score.mean("", [0.4], "lower", unedited=0.0).summary()}, "on a is 0.4 nats"),
    ],
)
def test_a_caution_needs_damage_beyond_noise_and_the_originals_own(scores, cause):
    caution = verdict(scores, command="compress", recipe={"edits": [{"type": "quantize"}]})["caution"]
    assert caution is None if cause is None else caution.endswith(f"{cause}: try a larger --size.")


@pytest.mark.parametrize(("budget", "advice"), [({"bits": 3}, "more --bits"), ({"max_kl": 1}, "a lower --max-kl")])
def test_a_caution_names_the_budget_that_was_given(budget, advice):
    scores = {"KL to the original (a)": Score.mean("", [0.4], "lower", unedited=0.0).summary()}
    found = verdict(scores, command="compress", recipe={"edits": [{"type": "quantize"} | budget]})
    assert found["caution"].endswith(f"try {advice}.")
