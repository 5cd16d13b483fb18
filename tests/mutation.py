"""Seeded damage to a JSON value."""

ODD = [
    None,
    True,
    -1,
    0,
    2,
    2**31,
    2**64,
    10**400,
    -0.5,
    1e39,
    float("nan"),
    "",
    "\0",
    "\ud800",
    "BYTES",
    [],
    {},
]
KEYS = [
    "parameters",
    "data",
    "shape",
    "binary_data_size",
    "shared_memory_region",
    "classification",
    "priority",
]


def mutate(value, rng):
    """A copy with one part replaced, wrapped, doubled, added or left out."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
        return rng.choice([rng.choice(ODD), [value], [value, value], {rng.choice(KEYS): rng.choice(ODD)}])
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    elif isinstance(copy, dict) and rng.random() < 0.15:
        copy[rng.choice(KEYS)] = mutate({}, rng)
    else:
        copy[key] = mutate(copy[key], rng)
    return copy
