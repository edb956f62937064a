"""The pages and plots that commands leave beside what they wrote."""
