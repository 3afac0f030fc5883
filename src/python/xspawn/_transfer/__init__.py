"""Carrying live definitions and values between processes; see docs/architecture.md."""
