"""Training and attacking every row of a robustness table. docs/table.md has the protocol."""
