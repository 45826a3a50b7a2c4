var orders = [
  { orderNo: "A-1001", status: "shipped", item: "Desk lamp" },
  { orderNo: "A-1002", status: "pending", item: "Bookshelf" }
]

exports.findOrders = function (query) {
  return orders.filter(function (order) {
    return !query.status || order.status === query.status
  })
}

exports.countOrders = function () {
  return { count: orders.length }
}
