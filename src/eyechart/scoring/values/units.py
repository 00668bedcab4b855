"""Units of measurement and currencies: their spellings, dimensions and exact factors."""

import re
from fractions import Fraction
from typing import NamedTuple

# dimension: {factor: spellings}. A name of four or more letters also matches in the plural and in any case.
_SPELLINGS = {
    "length": {
        "1e-9": "nm nanometer nanometre",
        "1e-6": "μm micrometer micrometre micron",
        "1e-3": "mm millimeter millimetre 毫米",
        "1e-2": "cm centimeter centimetre 厘米 см",
        "1e-1": "dm decimeter decimetre 分米",
        "1": "m meter metre 米 м",
        "1e3": "km kilometer kilometre 千米 公里 км",
        "0.0254": "in inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yard",
        "1609.344": "mi mile",
    },
    "length^3": {"1e-6": "ml mL cc milliliter millilitre 毫升", "1e-3": "l L liter litre 升"},
    "mass": {
        "1e-6": "mg milligram 毫克",
        "1e-3": "g gram 克",
        "1": "kg kilogram kilo 千克 公斤 кг",
        "1e3": "tonne 吨",
        "0.45359237": "lb lbs pound",
        "0.028349523125": "oz ounce",
    },
    "time": {
        "1e-3": "ms millisecond",
        "1": "s sec secs second 秒",
        "60": "min mins minute 分钟",
        "3600": "h hr hrs hour 小时",
        "86400": "day days 天",
        "604800": "week",
    },
    "calendar": {"1": "month", "12": "yr yrs year 年 岁"},
    "length/time": {"5/18": "kph kmh", "0.44704": "mph"},
    "angle": {"1": "° deg degree 度"},
    "radian": {"1": "rad radian"},
    "celsius": {"1": "°C celsius"},
    "fahrenheit": {"1": "°F fahrenheit"},
    "kelvin": {"1": "kelvin"},
    "force": {"1": "N newton", "1e3": "kN"},
    "energy": {"1": "J joule", "1e3": "kJ", "4184": "kcal"},
    "power": {"1e-3": "mW", "1": "W watt", "1e3": "kW kilowatt", "1e6": "MW megawatt"},
    "pressure": {"1": "Pa pascal", "1e3": "kPa", "1e6": "MPa"},
    "voltage": {"1e-3": "mV", "1": "V volt", "1e3": "kV"},
    "current": {"1e-3": "mA", "1": "A amp amps ampere"},
    "resistance": {"1": "Ω ohm ohms", "1e3": "kΩ"},
    "frequency": {"1": "Hz hertz", "1e3": "kHz", "1e6": "MHz", "1e9": "GHz"},
    "amount": {"1": "mol mole"},
    "data": {"1e3": "kB KB", "1e6": "MB", "1e9": "GB", "1e12": "TB"},
    "ratio": {"1e-2": "% percent", "1e-3": "‰"},
    "dollar": {"1": "$ US$ USD dollar 美元", "1e-2": "¢ cent"},
    "euro": {"1": "€ EUR euro"},
    "sterling": {"1": "£ GBP"},
    "yen": {"1": "¥ 元 円 yen yuan"},
    "rupee": {"1": "₹ Rs Rs. INR rupee"},
    "won": {"1": "₩ 원"},
    "ruble": {"1": "₽ ruble"},
    "morning": {"1": "am AM a.m A.M"},
    "afternoon": {"1": "pm PM p.m P.M"},
}
CURRENCY_PATTERN = r"(?:US\$|[$€£¥₹₩₽]|(?:USD|EUR|GBP|INR|Rs\.?)(?= ?\d))"
_POWER = re.compile(
    r"(?P<prefix>(?:square|sq\.?|cubic) |平方|立方)?(?P<name>.+?)(?P<suffix>\^\{?-?\d\}?| squared| cubed)?"
)


class Unit(NamedTuple):
    dimension: str
    factor: Fraction  # in the dimension's base unit


_UNITS = {
    spelling: Unit(dimension, Fraction(factor))
    for dimension, factors in _SPELLINGS.items()
    for factor, spellings in factors.items()
    for spelling in spellings.split()
}
_UNITS |= {f"{name}s": unit for name, unit in _UNITS.items() if len(name) >= 4}
_UNITS |= {name.upper(): _UNITS[name] for name in ("cm", "mm", "km", "kg", "ml", "oz", "lb", "lbs", "ft")}


def parse_unit(text: str) -> Unit | None:
    """Return the unit that all of `text` spells, such as "cm^2" or "miles per hour", or None."""
    text = re.sub(r"(?i)(?:degrees? |° )(?=celsius|fahrenheit)|(?<=°) |(?<=per) (?=cent$)", "", text.strip(" ."))
    numerator, *denominators = re.split(r" ?/ ?| per ", re.sub(r"degrees? (?=[CF]$)", "°", text), maxsplit=1)
    unit = _parse_power(numerator)
    if unit is None or not denominators:
        return unit
    divisor = _parse_power(denominators[0])
    return divisor and Unit(f"{unit.dimension}/{divisor.dimension}", unit.factor / divisor.factor)


def _parse_power(text: str) -> Unit | None:
    match = _POWER.fullmatch(text)
    if not match:
        return None
    name = match["name"].strip()
    unit = _UNITS.get(name) or (_UNITS.get(name.lower()) if len(name) >= 4 else None)
    power = match["prefix"] or match["suffix"]
    if unit is None or not power:
        return unit
    exponent = int(power.strip("^{}")) if power.startswith("^") else 2
    if "cub" in power or power == "立方":
        exponent = 3
    return Unit(f"{unit.dimension}^{exponent}", unit.factor**exponent)
