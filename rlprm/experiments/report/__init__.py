"""Reports on runs, audits and ablations. Each is built as a `Document`, and written in every format from that."""
