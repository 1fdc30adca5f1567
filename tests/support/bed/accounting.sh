# shellcheck shell=bash
# Accounting for slurm-bed: Debian's slurmdbd and MariaDB on the login host.
# alice has the accounts innovation, her default, and research-x, where a job may have one CPU.
# Besides `normal`, she has the QOS `pair`, for two nodes in all, and `debug`, for one job at a time.

configure_accounting() {
  (umask 077; cat >"$STATE/etc/slurmdbd.conf") <<CONF
DbdHost=login
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
LogFile=$STATE/log/slurmdbd.log
PidFile=/run/slurmdbd.pid
CONF
  # The controller soon forgets a job, so that only sacct knows of it.
  sed -i 's/^MinJobAge=.*/MinJobAge=2/' "$STATE/etc/slurm.conf"
  cat >>"$STATE/etc/slurm.conf" <<CONF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
PartitionName=own-account Nodes=ALL AllowAccounts=innovation AllowQos=normal PreemptMode=OFF
PartitionName=other-account Nodes=ALL AllowAccounts=research-x PreemptMode=OFF
CONF
}

start_accounting() {
  local database=(--no-defaults --user=root --datadir=/run/db --innodb-log-file-size=8M)
  mariadb-install-db "${database[@]}" --skip-test-db --force
  mariadbd "${database[@]}" --socket=/run/db.sock --bind-address=127.0.0.1 --skip-grant-tables &
  await test -S /run/db.sock
  slurmdbd
  await sacctmgr -i add cluster bed
  sacctmgr -i add qos pair MaxTRESPerUser=node=2
  sacctmgr -i add qos debug MaxJobsPerUser=1 MaxWall=30
  sacctmgr -i add account innovation,research-x
  sacctmgr -i add user alice Account=innovation DefaultAccount=innovation QOS=normal,pair,debug DefaultQOS=normal
  sacctmgr -i add user alice Account=research-x MaxTRES=cpu=1
}
