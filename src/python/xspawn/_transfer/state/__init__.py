"""What cells set inside imported modules; see "State inside modules" in docs/architecture.md."""
