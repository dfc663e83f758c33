"""The largest sizes that jaxboost accepts. `docs/limits.md` lists them for users."""

MAX_OUTPUTS = 10_000
MAX_FEATURES = 100_000_000
MAX_SCORES = 2**31 - 1  # rows times outputs, as JAX and the kernels index with int32
MAX_WORKING_BYTES = 16 << 30  # for the trees of one round, or for one array inside a loss


def require_at_most(count: int, limit: int, what: str, cure: str) -> None:
    """`what` has a `{}` for the count."""
    if count > limit:
        raise ValueError(f"{what.format(f'{count:,}')}, and the limit is {limit:,}. {cure}")
