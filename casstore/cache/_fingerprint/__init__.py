"""Turns keys, code and data into the digests that name cache entries.

`keys` encodes the keys that users give, and `fingerprint` describes any object, including its code.
`functions` combines the two for `memoize`, and `transforms` does so for preprocessing caches.

The bytes that these modules hash are a stored format. If they change, existing entries miss.
"""
