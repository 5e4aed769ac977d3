from lab.hashing import sha256_of

__all__ = ["sha256_of"]
