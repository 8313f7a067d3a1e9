"""One job through each interface: the library, the command line, Airflow and Dagster."""
