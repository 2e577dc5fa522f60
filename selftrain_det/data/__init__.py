"""Images, label formats, pools and the data check. Nothing here needs torch to load."""
