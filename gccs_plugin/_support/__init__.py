"""Support for the method: preprocessing, checks, files, devices and network inspection."""
