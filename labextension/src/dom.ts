/** Everything that is shown goes through here, as text. Nothing is ever parsed as markup. */

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  name: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  node.className = `gpucells-${name}`;
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection in it lasts. */
export function setText(node: HTMLElement, text: string): void {
  if (node.textContent !== text) {
    node.textContent = text;
  }
}

export function button(name: string, label: string, action: () => void): HTMLButtonElement {
  const node = element('button', name, label);
  node.type = 'button';
  node.addEventListener('click', action);
  return node;
}
