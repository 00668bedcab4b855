"""The line that describes how a local model ran."""

from eyechart.types import ExecutionStatistics

_DISPLAY_NAMES = {
    "flash_attention": "flash attention",
    "cuda_graphs": "CUDA graphs",
    "onednn": "oneDNN",
    "packed": "packed mode",
    "batched": "batched mode",
    "plain": "plain mode",
}


def format_execution(statistics: ExecutionStatistics) -> str:
    """Return the modes, the throughput and the reuse, followed by the reason for each disabled feature."""
    sentences = [f"Engine: {format_performance(statistics)}."]
    sentences += [f"Disabled: {reason}." for reason in format_disabled(statistics)]
    return " ".join(sentences)


def format_performance(statistics: ExecutionStatistics) -> str:
    parts = [_format_modes(statistics)]
    if statistics.seconds > 0:
        total_rate = (statistics.prompt_tokens + statistics.output_tokens) / statistics.seconds
        output_rate = statistics.output_tokens / statistics.seconds
        parts.append(f"{_format_rate(total_rate)} tokens/s ({_format_rate(output_rate)} generated)")
    if statistics.prompt_tokens:
        parts.append(f"{statistics.reused_prompt_tokens / statistics.prompt_tokens:.0%} of prompt tokens reused")
    return "; ".join(parts)


def format_disabled(statistics: ExecutionStatistics) -> list[str]:
    return [f"{_get_display_name(name)} ({reason.rstrip('.')})" for name, reason in statistics.disabled.items()]


def _format_modes(statistics: ExecutionStatistics) -> str:
    request_counts = {mode: count for mode, count in statistics.modes.items() if count}
    modes = []
    for mode, count in sorted(request_counts.items(), key=lambda item: -item[1]):
        unit = "request" if count == 1 else "requests"
        suffix = f" ({count:,} {unit})" if len(request_counts) > 1 else ""
        modes.append(_get_display_name(mode) + suffix)
    text = _join_words(modes)
    if statistics.optimizations:
        text += " with " + _join_words([_get_display_name(name) for name in statistics.optimizations])
    return text


def _get_display_name(name: str) -> str:
    return _DISPLAY_NAMES.get(name, name.replace("_", " "))


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"


def _join_words(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)
