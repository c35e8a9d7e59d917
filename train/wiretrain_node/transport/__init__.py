"""How nodes reach each other: `dial` opens a stream, `calls` types it, and `blobs` moves files."""
