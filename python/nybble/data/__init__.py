"""Users' data: from files to rows, and from rows to tokens."""
