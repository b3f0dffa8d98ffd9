"""The two ways in which the world can move under a build. Each makes it go over the graph again."""


class Retry(Exception):
    """Work that has finished is kept, so another pass repeats only what was affected."""


class Changed(Retry):
    """The source file named by the argument was edited after it was hashed."""


class Lost(Retry):
    """The cache no longer holds the content whose digest is the argument."""
