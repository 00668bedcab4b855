"""The sampler's distributions against transformers' logits processors."""

import math

import pytest
import torch
import transformers
from scipy import stats

from eyechart.models.local.engine.sampler import sample_tokens
from eyechart.models.local.engine.sequences import NOT_FINITE_ERROR, ForcedSequence, GeneratedSequence
from eyechart.types import SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOGITS = 2 * torch.randn(300, generator=torch.Generator().manual_seed(0))


def make_sequence(seed=0, prompt=(), **sampling):
    return GeneratedSequence(SamplingParams(**sampling), seed * 0x9E3779B1 + 12345, prompt, 10**6, None, ())


def sample_once(logits, sequences):
    sample_tokens(logits.expand(len(sequences), -1).to(DEVICE, copy=True), sequences).update_sequences()
    return [sequence.output_token_ids[-1] for sequence in sequences]


def compute_expected_probabilities(temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or len(LOGITS))]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, LOGITS[None].double())[0].softmax(-1)


def check_distribution(token_ids, probabilities):
    counts = torch.bincount(torch.tensor(token_ids), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(token_ids)
    is_common = expected >= 5
    statistic = ((counts - expected)[is_common] ** 2 / expected[is_common]).sum()
    assert statistic < stats.chi2.isf(1e-4, int(is_common.sum()))
    assert counts[is_common].min() > 0


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0},
        {"temperature": 2.5},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 150},
        {"temperature": 1.0, "top_p": 0.95},
        {"temperature": 3.0, "top_p": 0.05},
        {"temperature": 1.2, "min_p": 0.05},
        {"temperature": 2.0, "top_k": 1000, "top_p": 0.6, "min_p": 0.2},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_filtered_distribution(sampling):
    token_ids = sample_once(LOGITS, [make_sequence(seed, **sampling) for seed in range(12_000)])
    check_distribution(token_ids, compute_expected_probabilities(**sampling))


def test_steps_of_one_sequence_are_independent():
    sequences = [make_sequence(seed, temperature=1.0) for seed in range(4)]
    token_ids = [token_id for _ in range(800) for token_id in sample_once(LOGITS, sequences)]
    check_distribution(token_ids, compute_expected_probabilities(1.0))


def test_row_does_not_depend_on_the_other_rows():
    settings = [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_p": 0.9}, {"temperature": 2.0, "top_k": 99}] * 8
    batched_token_ids = sample_once(LOGITS, [make_sequence(seed, **sampling) for seed, sampling in enumerate(settings)])
    individual_token_ids = [
        sample_once(LOGITS, [make_sequence(seed, **sampling)])[0] for seed, sampling in enumerate(settings)
    ]
    assert batched_token_ids == individual_token_ids
    assert len(set(batched_token_ids)) > 8


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1e-300}, {"temperature": 5.0, "top_p": 1e-30}, {"temperature": 5.0, "top_k": 1}]
)
def test_extreme_settings_select_the_argmax(sampling):
    assert set(sample_once(LOGITS, [make_sequence(seed, **sampling) for seed in range(50)])) == {int(LOGITS.argmax())}


def test_presence_penalty_counts_the_reply_once_and_not_the_prompt():
    penalized_sequence = make_sequence(prompt=[0, 1], presence_penalty=1.5)
    default_sequence = make_sequence()
    for _ in range(5):
        sample_once(torch.tensor([3.0, 2.0, 1.0, 1.75]), [penalized_sequence, default_sequence])
    assert penalized_sequence.output_token_ids == [0, 1, 3, 0, 0]
    assert default_sequence.output_token_ids == [0] * 5


def test_repetition_penalty_ignores_a_prompt_token_without_a_logit():
    sequences = [make_sequence(prompt=[0, 3], repetition_penalty=2.0), make_sequence()]
    assert sample_once(torch.tensor([3.0, 2.0, -1.0]), sequences) == [1, 0]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "top_k": 5}])
def test_logits_that_are_not_finite_fail_only_their_row(value, sampling):
    logits = LOGITS.repeat(3, 1).to(DEVICE)
    logits[0, 7] = value
    sequences = [make_sequence(**sampling), make_sequence(**sampling), ForcedSequence([], [4, 9])]
    sample_tokens(logits, sequences).update_sequences()
    assert [sequence.error for sequence in sequences] == [NOT_FINITE_ERROR, None, None]
    assert sequences[2].log_probabilities == [pytest.approx(LOGITS.log_softmax(-1)[[4, 9]].tolist(), abs=1e-5)]
