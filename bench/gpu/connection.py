"""A client for the timed calls."""

from collections.abc import Mapping
from typing import Any

import halfpipe
from bundle import Bundle, CheckFailed


class Connection:
    """Keeps each call within the report's time, and checks where it ran."""

    def __init__(self, bundle: Bundle, address: str) -> None:
        self._bundle = bundle
        self._client = halfpipe.Client(address, retry_for=0)
        # So that the first timed call does not connect.
        self._client.check_health(timeout=bundle.seconds(10))

    def close(self) -> None:
        self._client.close()

    def run(
        self, program: str, inputs: Mapping[str, halfpipe.Input], **options: Any
    ) -> halfpipe.Outputs:
        try:
            outputs = self._client.run(program, inputs, timeout=self._bundle.seconds(60), **options)
        except halfpipe.Error as error:
            raise CheckFailed(str(error)) from error
        if not outputs.stats.device.startswith(self._bundle.device):
            raise CheckFailed(f"the call ran on {outputs.stats.device}")
        return outputs
