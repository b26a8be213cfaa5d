// A minimal virtual DOM. Strings only become text nodes, so nothing needs escaping.

const SVG_TAGS = ["svg", "path"];

export function h(tag, props, ...children) {
  const visibleChildren = children.flat(Infinity).filter((child) => child || child === 0);
  return { tag, props: props ?? {}, children: visibleChildren.map((child) => (child.tag ? child : String(child))) };
}

// Updates only the nodes that differ, so that focus, selections and scroll positions survive each refresh.
export function patch(parent, children) {
  const unused = Map.groupBy(parent.childNodes, (node) => node.identity);
  const nodes = children.map((child) => {
    const identity = child.tag ? `${child.tag} ${child.props.key ?? ""}` : "";
    const node = unused.get(identity)?.shift() ?? (child.tag ? createElement(child.tag) : new Text());
    node.identity = identity;
    if (child.tag) updateElement(node, child);
    else setText(node, child);
    return node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function createElement(tag) {
  return SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

function setText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function updateElement(node, { props, children }) {
  patch(node, children);
  const previousProps = node.props ?? {};
  for (const name of Object.keys({ ...previousProps, ...props })) {
    const value = props[name];
    if (name === "key" || value === previousProps[name]) continue;
    // A new `scrollKey` means new content, which is read from its top.
    if (name === "scrollKey") node.scrollTop = 0;
    else if (name.startsWith("on") || name === "checked") node[name] = value;
    // Assigning a date input its current value would clear a partly entered date.
    else if (name === "value" && node.localName !== "option") {
      if (node.value !== value) node.value = value ?? "";
    } else if (name === "style") Object.entries(value).forEach((entry) => node.style.setProperty(...entry));
    else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.props = props;
}
