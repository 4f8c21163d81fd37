"""Formats token counts, byte sizes and durations for a plan."""


def _format_with_unit(value: float | None, units: dict[str, float]) -> str:
    if not value:
        return ""
    name, unit = next((pair for pair in units.items() if value >= pair[1]), [*units.items()][-1])
    return f"{value / unit:,.{int(value < 10 * unit and unit > 1)}f}{name}"


def format_token_count(tokens: float | None) -> str:
    return _format_with_unit(tokens, {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3, "": 1})


def format_byte_size(byte_count: float | None) -> str:
    return _format_with_unit(
        byte_count, {" TiB": 2**40, " GiB": 2**30, " MiB": 2**20, " KiB": 2**10}
    )


def format_time_estimate(seconds: float | None) -> str:
    units = {" years": 365 * 86400, " days": 86400, " h": 3600, " min": 60, " s": 1}
    return _format_with_unit(seconds and max(seconds, 1), {**units})
