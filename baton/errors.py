"""Errors meant for people. Each says what was wrong, the limit, and what to do; any other exception is a bug."""


class BatonError(Exception):
    """A command prints it without a traceback."""


class ConfigError(BatonError):
    """The config, or the model that it names, cannot be served."""


class ApiError(BatonError):
    """One request's failure, as its client will see it."""

    status = 500

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BadRequest(ApiError):
    status = 400


class Unauthorized(ApiError):
    status = 401


class NotFound(ApiError):
    status = 404


class Conflict(ApiError):
    """A change that the cluster, as it stands, cannot make."""

    status = 409


class TooLarge(ApiError):
    status = 413


class QueueFull(ApiError):
    status = 429


class Unavailable(ApiError):
    status = 503
