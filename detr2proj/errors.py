"""The exceptions that callers are expected to handle."""

import signal


class UserError(Exception):
    """An error in the user's settings, data or weights. The message names the cause and the remedy."""


class UnreadableCheckpoint(UserError):
    """The file exists, but is corrupt or is not a checkpoint."""


class TrainingInterrupted(Exception):
    """A signal stopped the run. A checkpoint was saved, unless training had not started or a second signal arrived."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return f"Training was stopped by {signal.Signals(self.signal_number).name}. Continue it with resume=True."
