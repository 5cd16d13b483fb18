"""Guides on which llguidance overflows its stack."""

CHAINED_DEFINITIONS = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1300)} | {"1300": {}},
}
CHAINED_RULES = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(4500)) + 'r4500: "a"'
