"""Turns keys, code and data into the digests that name cache entries.

`keys` encodes the keys that users give, and `fingerprint` describes any object, including its code.
`tracking` keeps a fingerprint current. `functions` makes the keys of `memoize` from these, and
`transforms` those of the preprocessing caches.

The bytes that these modules hash are a stored format. If they change, existing entries miss.
"""
