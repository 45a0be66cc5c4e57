"""Why a legal layout gets no vector kernel. These become warnings, never errors."""


class NotVectorisable(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}, so it runs as portable C; {remedy}")


class TooLarge(NotVectorisable):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, "use the `interleave` shorthand, with fewer rows, smaller blocks or fewer terms")
