"""State that is split over ranks or files: who holds what, and moving it to where it is needed."""
