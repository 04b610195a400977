"""Many runs side by side: tables, comparisons, scaling laws and figures."""
