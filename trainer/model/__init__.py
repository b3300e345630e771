"""One model for all families, independent of how it is split over devices."""
