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

/** The text, with a place for a line to break after each underscore. */
export function breakable(text: string): (Node | string)[] {
  return text.split(/(?<=_)/).flatMap(piece => [piece, document.createElement('wbr')]);
}

/** The first click of a double click may move things, and the second would land on something else. */
export function onSingleClick(node: HTMLElement, action: (event: MouseEvent) => void): void {
  node.addEventListener('click', event => {
    if (event.detail < 2) {
      action(event);
    }
  });
}

export function button(name: string, label: string, action: () => void): HTMLButtonElement {
  const node = element('button', name, label);
  node.type = 'button';
  onSingleClick(node, action);
  return node;
}
