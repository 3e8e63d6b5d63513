"""The bits that stored topics and records carry, in whatever protocol they came."""

# A topic's permission bits.
PERM_INHERIT = 1
PERM_WRITE = 2
PERM_READ = 4

# A record's `sysFlag` bits.
COMPRESSED = 0x1
MULTI_TAG = 0x2
TRANSACTION_MASK = 0xC
TRANSACTION_PREPARED = 0x4
TRANSACTION_COMMIT = 0x8
TRANSACTION_ROLLBACK = 0xC
BORN_HOST_V6 = 0x10
STORE_HOST_V6 = 0x20
INNER_BATCH_MASK = 0xC0
CODEC_MASK = 0x700
