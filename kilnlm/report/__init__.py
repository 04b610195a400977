"""Many runs side by side: tables, laws and pictures."""
