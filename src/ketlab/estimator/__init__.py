"""Plan measurement jobs and estimate expectation values from their shots. Submits nothing."""
