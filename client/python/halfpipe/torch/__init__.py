"""Converts PyTorch models into Halfpipe programs. It needs the extra `halfpipe[torch]`."""

try:
    from halfpipe.torch.conversion import Converted, convert
except ModuleNotFoundError as error:
    error.add_note("Converting models needs the extra: pip install 'halfpipe[torch]'")
    raise

__all__ = ["Converted", "convert"]
