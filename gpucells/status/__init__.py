"""What users are told about tasks: snapshots, `%gpuwhy`, tables and the dashboard's HTML."""
