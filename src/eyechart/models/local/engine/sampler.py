"""Chooses the next token of every row on the device, and reads all results in one transfer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from eyechart.models.local.device import copy_to_device
from eyechart.models.local.engine.attention_plan import IntArray
from eyechart.models.local.engine.grammar import mask_logits
from eyechart.models.local.engine.sequences import SequenceState
from eyechart.types import SamplingParams

_GROUP_SIZE = 128
_MAX_REJECTION_FAILURE = 1e-4  # the probability that top-p sampling exhausts its draws and takes the argmax
_MIN_TEMPERATURE = 1e-30  # a smaller one is 0 in float32
# The constants of SplitMix64, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIX_STEPS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


@dataclass(frozen=True)
class PendingSamples:
    """A step's results, which the device may still be computing."""

    sequences: Sequence[SequenceState]
    values: Tensor  # a token id for each row, or -1 if its logits are not finite; then all requested log-probabilities

    def update_sequences(self) -> None:
        """Wait for the device, and give each sequence its result."""
        values = self.values.tolist()
        offset = len(self.sequences)
        for sequence, token_id in zip(self.sequences, values, strict=False):
            end = offset + len(sequence.scored_token_ids)
            sequence.append_result(int(token_id) if token_id >= 0 else None, values[offset:end])
            offset = end


def sample_tokens(logits: Tensor, sequences: Sequence[SequenceState]) -> PendingSamples:
    """Queue the choice of one token for each row of `logits` [rows, vocabulary], which may be overwritten."""
    log_probabilities = _gather_log_probabilities(logits, sequences)
    logits = _apply_penalties(logits, sequences)
    mask_logits(logits, [sequence.grammar for sequence in sequences])
    token_ids = logits.argmax(-1, keepdim=True)
    max_logits = logits.gather(-1, token_ids).float()
    rows_by_settings: dict[tuple[float, int, float, float], list[int]] = {}
    for row, sequence in enumerate(sequences):
        params = sequence.params
        if params.temperature:
            rows_by_settings.setdefault((params.temperature, params.top_k, params.top_p, params.min_p), []).append(row)
    for rows in rows_by_settings.values():
        selection = slice(None) if len(rows) == len(sequences) else copy_to_device(rows, logits.device)
        seeds = copy_to_device([sequences[row].get_step_seed() for row in rows], logits.device)
        token_ids[selection] = _draw_tokens(logits[selection], max_logits[selection], seeds, sequences[rows[0]].params)
    token_ids = token_ids.where(max_logits.isfinite(), -1).flatten().float()  # float32 is exact up to 2**24
    values = token_ids if log_probabilities is None else torch.cat([token_ids, log_probabilities])
    return PendingSamples(sequences, values)


def _gather_log_probabilities(logits: Tensor, sequences: Sequence[SequenceState]) -> Tensor | None:
    if not any(sequence.scored_token_ids for sequence in sequences):
        return None
    indices, _ = _index_tokens([sequence.scored_token_ids for sequence in sequences], logits)
    return logits.log_softmax(-1, dtype=torch.float32).view(-1)[indices]


def _apply_penalties(logits: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    if not any(sequence.has_penalties for sequence in sequences):
        return logits
    logits = logits.float().contiguous()

    def apply_penalty(token_ids: list[Sequence[int]], penalties: list[float], operator: Callable[..., Tensor]) -> None:
        indices, rows = _index_tokens(token_ids, logits)
        values = copy_to_device(np.array(penalties)[rows], logits.device, np.float32)
        logits.view(-1)[indices] = operator(logits.view(-1)[indices], values)

    apply_penalty(
        [sequence.repeated_token_ids for sequence in sequences],
        [sequence.params.repetition_penalty for sequence in sequences],
        lambda values, penalties: torch.where(values > 0, values / penalties, values * penalties),
    )
    apply_penalty(
        [sequence.present_token_ids for sequence in sequences],
        [sequence.params.presence_penalty for sequence in sequences],
        torch.sub,
    )
    return logits


def _index_tokens(token_ids: Sequence[Sequence[int]], logits: Tensor) -> tuple[Tensor, IntArray]:
    """Return the index in the flattened `logits`, and the row, of each token in `token_ids` that has a logit."""
    rows = np.arange(len(token_ids)).repeat(list(map(len, token_ids)))
    columns = np.concatenate([np.asarray(row_ids, np.int64) for row_ids in token_ids])
    has_logit = columns < logits.shape[1]  # a prompt's image token can lie beyond the output vocabulary
    rows, columns = rows[has_logit], columns[has_logit]
    return copy_to_device(rows * logits.shape[1] + columns, logits.device), rows


def _draw_tokens(logits: Tensor, max_logits: Tensor, seeds: Tensor, params: SamplingParams) -> Tensor:
    """Sample [rows, 1] token ids after temperature, top-k, top-p and min-p, without sorting the vocabulary."""
    candidate_ids = None
    if 0 < params.top_k < logits.shape[1]:
        candidate_ids = logits.topk(params.top_k, sorted=False).indices.sort().values
        logits = logits.gather(-1, candidate_ids)
    weights = logits.sub_(max_logits) if logits.dtype == torch.float32 else logits - max_logits
    if params.temperature != 1:
        weights /= max(params.temperature, _MIN_TEMPERATURE)
    weights.exp_()  # the largest is 1
    if weights.shape[1] % _GROUP_SIZE:
        weights = pad(weights, (0, -weights.shape[1] % _GROUP_SIZE))
    max_mass = params.top_p * weights.sum(-1, keepdim=True) if params.top_p < 1 else None
    if params.min_p:
        weights.masked_fill_(weights < params.min_p, 0)
    groups = weights.unflatten(1, (-1, _GROUP_SIZE))
    draw_count = _count_draws(params.top_p)
    noise = _generate_exponential_noise(seeds, draw_count * (groups.shape[1] + _GROUP_SIZE)).chunk(draw_count, 1)
    indices = _draw_index(groups, groups.sum(-1), noise[0])
    if max_mass is not None:
        # A token is in the nucleus if the likelier tokens weigh less than `max_mass`. If not, draw again among those.
        for round_index in range(1, draw_count + 1):
            likelier = groups.where(groups > weights.gather(-1, indices)[..., None], 0)
            group_sums = likelier.sum(-1)
            if round_index < draw_count:
                next_indices = _draw_index(likelier, group_sums, noise[round_index])
            else:
                next_indices = _draw_index(likelier, likelier.amax(-1), torch.ones_like(noise[0]))
            indices = indices.where(group_sums.sum(-1, keepdim=True) < max_mass, next_indices)
    indices = indices.clamp_(max=logits.shape[1] - 1)  # a row that is not finite may point into the padding
    return indices if candidate_ids is None else candidate_ids.gather(-1, indices)


def _draw_index(groups: Tensor, group_weights: Tensor, noise: Tensor) -> Tensor:
    """Gumbel-max over groups, then in one group. Unlike with a cumulative sum, rounding flips it only at a tie."""
    group_noise, token_noise = noise.split([groups.shape[1], _GROUP_SIZE], 1)
    group_indices: Tensor = (group_weights / group_noise).argmax(-1, keepdim=True)
    token_weights = groups.gather(1, group_indices[..., None].expand(-1, 1, _GROUP_SIZE))[:, 0]
    return group_indices * _GROUP_SIZE + torch.argmax(token_weights / token_noise, -1, keepdim=True)


@cache
def _count_draws(top_p: float) -> int:
    """The number of rejected draws is at most Poisson-distributed, with mean -ln(top_p)."""
    mean = -math.log(top_p)
    draw_count, probability, tail = 1, top_p, 1 - top_p
    while tail > _MAX_REJECTION_FAILURE and draw_count < 32:
        probability *= mean / draw_count
        tail -= probability
        draw_count += 1
    return draw_count


def _generate_exponential_noise(seeds: Tensor, count: int) -> Tensor:
    """Return [rows, count] exponential variates. A row's depend only on its seed, whatever the batch and the device."""
    state = seeds[:, None] + torch.arange(1, count + 1, device=seeds.device) * _INCREMENT
    for shift, multiplier in _MIX_STEPS:
        state ^= (state >> shift) & (2 ** (64 - shift) - 1)  # the mask makes the shift logical
        state *= multiplier
    uniform = ((state >> 41).float() + (2**22 + 0.5)) / 2**23
    return uniform.log_().neg_()
