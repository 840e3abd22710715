"""Pairwise masks: one partner adds a shared keystream, and the other subtracts it.

This is the masking of Bonawitz et al. (CCS 2017), without their recovery of dropouts: after a failure the
swarm restarts with new keys.
"""

from collections.abc import Iterable
from hashlib import blake2b

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from ..core.errors import GaveUp

_NONCE = bytes(16)  # each key has a single stream, which is never rewound


class PairwiseMasks:
    """One agent's keystreams. `private_key` is 32 random bytes, and must not be used again."""

    def __init__(self, private_key: bytes) -> None:
        self._private_key = X25519PrivateKey.from_private_bytes(private_key)
        self.public_key: bytes = self._private_key.public_key().public_bytes_raw()
        self._streams: list[tuple[bool, CipherContext]] = []
        """For each partner, whether this agent adds the keystream, and the cipher that generates it."""

    def add_partners(self, public_keys: Iterable[bytes]) -> None:
        """Derive a keystream for each of `public_keys`, by X25519 and ChaCha20."""
        for partner_key in public_keys:
            try:
                secret = self._private_key.exchange(X25519PublicKey.from_public_bytes(partner_key))
            except ValueError:
                raise GaveUp("A mask partner sent an invalid X25519 public key.") from None
            # Hashed with both public keys, as RFC 7748, section 6.1, specifies.
            key_material = b"".join([secret, *sorted([self.public_key, partner_key])])
            cipher = Cipher(ChaCha20(blake2b(key_material, digest_size=32).digest(), _NONCE), None)
            self._streams.append((self.public_key < partner_key, cipher.encryptor()))

    def generate_mask(self, byte_count: int) -> int:
        """Consume `byte_count` bytes of every keystream, and return their signed sum.

        If all members do so, their masks add up to zero.
        """
        mask, zeros = 0, bytes(byte_count)
        for is_added, stream in self._streams:
            term = int.from_bytes(stream.update(zeros), "little")
            mask = mask + term if is_added else mask - term
        return mask
