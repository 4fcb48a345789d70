"""The Tianyan cloud: its client, the submission policy, the journal and result polling."""
