"""The errors that grainflow itself raises."""

import pickle


class GrainflowError(Exception):
    """Base of grainflow's own errors. What a grain raises keeps its own type."""


class ConnectError(GrainflowError):
    """The broker cannot be reached."""


class AuthError(GrainflowError):
    """The token is missing, or is not the broker's."""


class NoWorkers(GrainflowError):
    """No worker that fits the job joined within the time allowed."""


class BuildError(NoWorkers):
    """No host could build the environment that the client asked for."""


class WorkerLost(GrainflowError):
    """A grain keeps killing its worker, or its state was lost with a worker and cannot be rebuilt."""


class GrainTimeout(GrainflowError):
    """A grain ran for longer than `timeout`."""


class RemoteError(GrainflowError):
    """A grain raised an exception that this process cannot load."""


class LimitExceeded(GrainflowError):
    """A request is past a documented limit."""


class VersionMismatch(GrainflowError):
    """The two ends speak different versions of the protocol."""


class Cancelled(GrainflowError):
    """The round was cancelled, or its job or client closed."""


class Stopped(GrainflowError):
    """Raised in a grain by `gf.report`, once `report.stop()` was called for it or its job was cancelled."""


class PickleError(GrainflowError, TypeError, pickle.PicklingError):
    """A function, item, argument or result cannot be pickled or unpickled."""


class CheckpointError(GrainflowError):
    """A checkpoint belongs to another job, is damaged or in use, or cannot be written."""


class DeviceError(GrainflowError):
    """A device that was asked for is missing or cannot be used."""


class ProtocolError(GrainflowError):
    """A peer sent a malformed or unexpected message, so its link is dropped."""
