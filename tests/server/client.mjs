// Drives the npm client, and prints its results as JSON. Arguments: the path of its index.js, a port and a password.
const [modulePath, port, password] = process.argv.slice(2)
const { DDB, DdbFunction, DdbFunctionType, DdbInt, DdbVectorDouble } = await import(modulePath)

const client = new DDB(`ws://127.0.0.1:${port}`, { username: 'admin', password })
const printed = []
client.print_message = false
client.listeners.push(({ type, data }) => type === 'print' && printed.push(data))
await client.connect()

await client.upload(['prices'], [new DdbVectorDouble(new Float64Array(100_000).fill(0.5))])
await client.execute('database("dfs://market", VALUE, 1 2).createDimensionTable(table(1 2 as id), `bars); 0')
const results = {
  sum: await client.execute('print("summing"); sum(prices)'),
  call: (await client.call('add', [new DdbInt(1), new DdbInt(2)])).value,
  invoke: await client.invoke('upper', ['abc']),
  table: await client.execute('table(symbol(`a`b) as sym, [1.5, NULL] as px, symbol(`c`c) as venue)'),
  error: await client.execute('missing(1)').catch(error => error.message),
  printed,
  // The calls of the VS Code extension.
  user: (await client.call('getCurrentSessionAndUser')).value[1].value,
  nodeType: (await client.call('getNodeType')).value,
  controller: (await client.call('getControllerAlias')).value,
  isClientAuth: await client.invoke('isClientAuth'),
  nodes: await client.invoke('getClusterPerf', [true]),
  expiration: (await client.call('license')).to_dict({ strip: true }).expiration,
  variables: (await client.invoke('objs', [true])).map(variable => variable.name),
  syntax: await client.invoke('syntax', [new DdbFunction('getClusterDFSTables', DdbFunctionType.SystemFunc)]),
  tables: await client.invoke('getClusterDFSTables'),
  catalogs: await client.invoke('getAllCatalogs'),
}
client.disconnect()
console.log(JSON.stringify(results))
