"""Pictures. Import these modules only where one is drawn, since they load Matplotlib."""
