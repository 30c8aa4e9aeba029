"""Memory sizes as users write them."""

from accelerate.utils import convert_file_size_to_int


def parse_size(name: str, size: int | float | str | None) -> int | None:
    """Bytes, from a number or a string such as "24GiB" or "500 MB"."""
    if size is None:
        return None
    try:
        if isinstance(size, bool):
            raise TypeError
        # The library would read the "b" of "2gb" as bits.
        return convert_file_size_to_int(
            size.strip().upper() if isinstance(size, str) and not size.isdigit() else int(size)
        )
    except (ValueError, TypeError, OverflowError):
        raise ValueError(
            f'{name} must be a number of bytes or a size such as "2GiB" or "500 MB"; got {size!r}.'
        ) from None
