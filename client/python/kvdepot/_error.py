class Error(Exception):
    """A failure that the daemon or the C++ libraries reported.

    `code` is the name of a gRPC status code, such as "UNAVAILABLE"; docs/protocol.md lists them.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
