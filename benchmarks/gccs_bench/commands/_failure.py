"""How a command ends badly without losing what it has found."""


class Failure(Exception):
    def __init__(self, text: str, reason: str, status: int) -> None:
        super().__init__(reason)
        self.text, self.status = text, status
