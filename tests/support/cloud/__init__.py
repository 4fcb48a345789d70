"""Mock upstreams, deployments and stored data for the tests of the cloud tools."""
