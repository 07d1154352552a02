"""The Redfish driver, and the procedure that takes a pod through an upgrade."""
